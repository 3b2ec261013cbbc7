# Teaches Flan-T5 base to work through the word problems of GSM8K.
run:
  name: flan-t5-base

model:
  fallback: google/flan-t5-base
  max_context_width: 512
  optim:
    lr: 3e-4
  data:
    fallback:
      path: openai/gsm8k
      subset: main
      val_split: test
      columns: {prompt: question, completion: answer}
