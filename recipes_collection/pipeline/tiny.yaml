# @package _global_
# Tokenizes Python's language reference, pre-trains a tiny Llama on it in two processes, and evaluates it. Offline.
defaults:
  - override /data_preparation: generic/tiny
  - override /recipes: tiny/pretrain
  - override /evaluation: generic/tiny

stages: [data_preparation, training, evaluation]

recipes:
  trainer:
    devices: 2
