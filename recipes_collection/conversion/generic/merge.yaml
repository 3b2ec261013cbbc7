# The earlier stage's adapter added into its base model, in the dtype that most servers use.
model:
  dtype: bfloat16
