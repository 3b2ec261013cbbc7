"""Translates LLMFT and verl recipes for our own trainer."""
