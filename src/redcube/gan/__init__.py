"""StyleGAN2, which generates the proposals of DisCo-G."""
