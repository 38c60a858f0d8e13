"""Gibbs sampling of an FM's posterior, and folding it into one ordinary FM."""
