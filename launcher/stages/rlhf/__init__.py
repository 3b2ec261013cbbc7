"""The stages that train on preferences and rewards."""
