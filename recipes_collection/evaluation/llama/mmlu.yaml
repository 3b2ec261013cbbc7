# Knowledge in 57 subjects (Hendrycks et al., 2021), five-shot.
tasks: [mmlu]
num_fewshot: 5
