# @package _global_
# Every supervised stage in one offline chain, from raw text to an evaluated, exported model.
defaults:
  - override /quality_filtering: generic/tiny
  - override /data_preparation: generic/tiny
  - override /recipes: tiny/pretrain
  - override /fine_tuning: tiny/default
  - override /prompt_learning: tiny/default
  - override /adapter_learning: tiny/default
  - override /ia3_learning: tiny/default
  - override /peft: tiny/default
  - override /conversion: generic/tiny
  - override /evaluation: llama/tiny
  - override /export: generic/tiny

# Each of the four adapter stages starts from the fine-tuned model. Conversion merges the last, which is LoRA.
stages:
  - quality_filtering
  - data_preparation
  - training
  - fine_tuning
  - prompt_learning
  - adapter_learning
  - ia3_learning
  - peft
  - conversion
  - evaluation
  - export

recipes:
  run:
    name: tiny-all
