"""What the Hugging Face and Lightning integrations share. It imports neither."""
