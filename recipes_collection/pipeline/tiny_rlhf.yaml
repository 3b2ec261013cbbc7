# @package _global_
# Pre-trains a tiny Llama, learns a reward model from pairs, optimises it with PPO, and evaluates the result. Offline.
defaults:
  - override /recipes: tiny/pretrain
  - override /rlhf_rm: tiny/default
  - override /rlhf_ppo: tiny/default
  - override /evaluation: generic/tiny

stages: [training, rlhf_rm, rlhf_ppo, evaluation]

recipes:
  run:
    name: tiny-rlhf
