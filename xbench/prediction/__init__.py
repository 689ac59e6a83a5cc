"""Labelling new images with a trained model. Start reading at `predict.py`."""
