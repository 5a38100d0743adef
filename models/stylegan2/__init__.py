"""The StyleGAN2 generator and discriminator of FPGAN-Control."""
