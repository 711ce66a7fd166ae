"""Running diffusers' own VAE classes on the engine. diffusers is imported only once `for_diffusers` is called."""
