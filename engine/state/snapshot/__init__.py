"""Copies tensors into the bytes of a safetensors file."""
