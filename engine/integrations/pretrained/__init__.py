"""Makes the files that Hugging Face's `from_pretrained` needs besides the weights, for a save to attach."""
