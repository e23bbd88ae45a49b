"""From an image to its `Prediction`: model selection, the stages and their schedulers."""
