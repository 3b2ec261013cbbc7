# The earlier stage's adapter added into its base model, in the narrowest precision that keeps what tuning changed.
merge_adapter: true
