"""A flow transformer that predicts the tokens of several cameras."""
