# The billion-token sample of RedPajama (Together Computer, 2023), with the tokenizer of Llama 2.
# Its makers have taken it off the hub; this is a third party's Parquet copy, pinned to one commit.
data:
  fallback:
    path: liang2kl/RedPajama-Data-1T-Sample-Backup
    revision: c2c1504dcb5887121b04787e36055e32aeb9017c
  val_share: 0.002
tokenizer:
  name_or_path: meta-llama/Llama-2-7b-hf
sequence_length: 4096
