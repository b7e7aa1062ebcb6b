"""The decoupled diffusion transformer (DDT, arXiv 2504.05741) in the form that RAEv2's weights have."""
