"""Forecasts each stage's steps, hours and dollars."""
