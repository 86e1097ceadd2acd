"""The functions of `briki`, most of which are also methods of Tensor."""
