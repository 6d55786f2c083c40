"""The loops of recurrent layers, such as the gated delta rule, move and keep less in training."""
