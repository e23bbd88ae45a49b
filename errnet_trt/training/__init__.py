"""The paper's recipe: its settings, data, losses and loop."""
