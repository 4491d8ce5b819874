"""The input pipeline: sources → examples → image cache → splits → batches → augmentation."""
