"""Puts the drop-in inside the loaders that timm, Accelerate and the Hugging Face Trainer make."""
