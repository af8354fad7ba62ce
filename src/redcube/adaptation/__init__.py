"""Methods that improve a trained model with unlabeled images."""
