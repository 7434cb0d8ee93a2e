"""Until `probe` reads its prompts itself."""
