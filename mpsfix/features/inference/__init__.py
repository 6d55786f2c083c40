"""Generation and inference: a LoRA decodes with fewer launches, and a call that would pass the budget is split."""
