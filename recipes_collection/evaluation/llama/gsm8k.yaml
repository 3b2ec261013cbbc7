# School arithmetic problems (Cobbe et al., 2021), five-shot.
tasks: [gsm8k]
num_fewshot: 5
