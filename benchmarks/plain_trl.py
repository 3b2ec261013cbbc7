"""A peer in training.py: `plain_trl.py MODEL DATA OUTPUT SETTINGS`, the last as JSON for SFTConfig."""

import json
import sys

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

model, data, output, settings = sys.argv[1:]
with open(data, encoding="utf-8") as lines:
    examples = Dataset.from_list([json.loads(line) for line in lines])
trainer = SFTTrainer(model, SFTConfig(output, **json.loads(settings)), train_dataset=examples)
trainer.train()
trainer.save_model()
