# What several families share: methods that do not apply, and lines for their recipes.
experts:
  without: [qlora] # bitsandbytes quantises linear layers, and the experts are none
  adapted:
    model:
      peft:
        target_modules: [q_proj, k_proj, v_proj, o_proj]

# With experts, LoRA adapts the layers that mix tokens. These traits follow `experts`, and name theirs.
latent_attention:
  adapted:
    model:
      peft:
        target_modules: [q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj]

linear_attention:
  adapted:
    model:
      peft:
        target_modules: [q_proj, k_proj, v_proj, o_proj, in_proj_qkv, in_proj_z, out_proj]

mamba:
  adapted:
    model:
      peft:
        target_modules: [q_proj, k_proj, v_proj, o_proj, in_proj] # PEFT refuses Mamba's out_proj

large_vocabulary:
  recipe:
    model:
      train_batch_size: 1 # the logits of one sequence take several GiB

not_causal:
  without: [dpo, grpo]
  recipe:
    model:
      max_context_width: 512
      fit_tokens_per_step: false # counts examples
      train_batch_size: 8
      data:
        fallback:
          max_lost_share: 0.95 # at this width, most of the default chats are cut
