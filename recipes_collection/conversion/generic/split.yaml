# One file for each tensor-parallel rank. To join them, give their folder as model.hf_model_name_or_path.
tensor_parallel_size: 2
