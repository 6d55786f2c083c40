"""The parts of a transformer layer, with backward passes that keep and move less than autograd's."""
