"""The parts of `radial-attn finetune`. `course` puts them in order."""
