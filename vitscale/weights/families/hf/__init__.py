"""The models of Hugging Face's transformers."""
