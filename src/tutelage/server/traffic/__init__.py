"""Replacing an app's provider: pass its calls on, record them, learn from them, shadow them and take them over."""
