"""What each input means, said once: for the nodes' tooltips, their help pages, and `--help`."""

INPUTS = {
    # The VAE
    "vae": "A Wan, LTX or tiny video VAE, from any loader. Any other runs its own code, untiled.",
    "vae_name": "A safetensors, GGUF or .pth file in models/vae or models/vae_approx.",
    "vae_file": "A safetensors, GGUF or .pth file, or a diffusers folder.",
    "precision": "The number format that the VAE runs in. Left to itself, it is bfloat16 on a GPU that has it. "
    "float16 can overflow in the LTX VAEs.",
    "device": "Where the tiles run. Left to itself, it is the GPU if there is one; in ComfyUI, --cpu-vae counts too.",
    "kernels": "auto: the fastest code that this device can run. plain: only what torch runs by itself, with no Triton "
    "and no Winograd. Try plain after a crash or a wrong picture.",
    "latent_scaling": "For tiny Wan VAEs only, and about the VAE, not the latent: taew files take normalised latents, "
    "lighttae files raw ones. Change it if the colours come out washed or burnt.",
    "when_not_tiled": "What happens to a video VAE that cannot be tiled. warn: it runs its own code, with no memory "
    "limit, and the summary says why. stop: the run ends with an error.",
    # Memory
    "memory_gib": "The most GPU memory (RAM on a CPU) to use, in GiB, beside the loaded weights and the result. It "
    "changes the speed, not the picture. 0: what is free.",
    "tile_frames": "Tile length in latent frames (4 frames each for Wan, 8 for LTX). 0: automatic.",
    "tile_size": "Tile height and width in pixels. It changes speed and memory, not the picture. 0: automatic.",
    "host_gib": "The most RAM to use, in GiB, the result included. To stay within it, a long clip is worked on in "
    "stretches, which repeats some work. 0: what is free.",
    "temporal_overlap": "-1: the exact result. From 0 up: stable-diffusion.cpp's approximate tiles for LTX, with this "
    "many latent frames of look-ahead. It must be smaller than tile_frames, if that is set.",
    # Encoding
    "pixels": "The frames of one clip.",
    "video": "The clip. A file is read a few frames at a time, and a trim is respected.",
    "source_first_frame": "The first frame of the source to encode, from 0. Negative: counted from the end.",
    "source_frame_count": "The most frames to encode, counted at the new rate. 0: all up to the end.",
    "width": "Scale to this width, in pixels. With a height too, what does not fit is cropped. 0: keep the shape.",
    "height": "Scale to this height, in pixels. With a width too, what does not fit is cropped. 0: keep the shape.",
    "source_frame_rate": "Drop or repeat frames to reach this many per second. Numbered pictures are taken to have "
    "this rate. 0: the source's.",
    "extra_frames": "Frames past 4n + 1 (Wan) or 8n + 1 (LTX). trim: drop them, and say so. pad: repeat the last "
    "frame; this pack's decodes give the original count back. error: stop.",
    "extra_pixels": "Sides that are no multiple of 8 (Wan 2.1), 16 (Wan 2.2) or 32 (LTX). crop: cut around the centre, "
    "and say so. pad: repeat the edge; this pack's decodes give the original size back.",
    "colour_matrix": "Of the source, if its tag is wrong or missing. Left to itself, it is the tag, else a guess that "
    "is told.",
    "colour_range": "Of the source, if its tag is wrong or missing. Left to itself, it is the tag, else limited.",
    "latent_values": "What the latent holds. raw: the values of ComfyUI's LATENT. normalised: what the diffusion model "
    "sees, as in WanVideoWrapper's, diffusers' and trainers' latents. For LTX the two are the same.",
    # Decoding
    "samples": "A video latent. Of an audio and video latent, the video is decoded.",
    "key": "Which tensor is the latent, in a file that holds several.",
    "decode_timestep": "For LTX-Video 0.9.1 to 0.9.8, from 0 to 1: how noisy the decoder is told that the latent is.",
    "decode_noise_scale": "For LTX-Video 0.9.1 to 0.9.8, from 0 to 1: the share of noise mixed into the latent.",
    "seed": "Of the decoder's noise, in 64 bits. The same seed gives the same noise, at any tiling and on any device.",
    "first_frame": "The first frame to decode, from 0. Negative: counted from the end.",
    "frame_count": "How many frames to decode. 0: all up to the end.",
    "crop_x": "The left edge of the part to decode, in pixels.",
    "crop_y": "The top edge of the part to decode, in pixels.",
    "crop_width": "The width of the part to decode, in pixels. 0: up to the right edge.",
    "crop_height": "The height of the part to decode, in pixels. 0: down to the bottom edge.",
    # Writing
    "audio": "Starts with the latent's first frame, and is cut to match.",
    "frame_rate": "Frames per second. 0: the latent's own, else 16 for Wan 2.1 and Wan 2.2 14B, and 24 for the rest.",
    "quality": "For H.264 and H.265, the rate factor: best 10, high 17, medium 23, low 28. For ProRes: 4444, 422 HQ, "
    "422 and 422 LT. The other formats are lossless.",
    "format": "h264: 8 bits, plays everywhere. h265: 10 bits. prores: 10 bits, for editing. ffv1: 16 bits, lossless. "
    "png: numbered 16-bit pictures. exr: numbered pictures of floats, unclamped. The last four keep alpha.",
    "first_number": "The number of a sequence's first picture.",
    "filename_prefix": "The folder and name under output/. A counter is added.",
    "last_frames": "How many frames the last_frame output gives.",
    "earlier_video": "A video of the same size and rate, which the new frames follow. If this node made it in the same "
    "format, it is copied, not encoded again.",
    "repeated_frames": "How many of the first new frames repeat the earlier video's last, and are dropped.",
}
