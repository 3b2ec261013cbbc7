"""The stages that pre-train and tune a model, and the sizing of their hardware."""
