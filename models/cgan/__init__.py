"""The `cgan` generator: a conditional GAN that renders a master print at full resolution."""
