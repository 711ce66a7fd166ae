"""What each input means, said once: for the nodes' tooltips, their help pages, and `--help`."""

INPUTS = {
    # The VAE
    "vae": "Connect a Wan, LTX, HunyuanVideo 1.5, Qwen-Image or tiny VAE, from any loader. Any other runs its own "
    "code, untiled.",
    "vae_name": "Choose a safetensors, GGUF or .pth file from models/vae or models/vae_approx.",
    "vae_file": "Give a safetensors, GGUF or .pth file, or a diffusers folder.",
    "precision": "This is the number format that the VAE runs in. The automatic choice is bfloat16 on a GPU that has "
    "it. The LTX VAEs can overflow in float16.",
    "device": "This is where the VAE runs. The automatic choice is the GPU if there is one, unless ComfyUI was told to "
    "run VAEs on the CPU.",
    "kernels": "With auto, the fastest code for this device runs. With plain, only torch's own code runs, without "
    "compiled norms or Winograd. Try plain after a crash or a wrong picture.",
    "latent_scaling": "This matters only for tiny Wan and HunyuanVideo VAEs: taew and taehv files take normalised "
    "latents, and lighttae files take raw ones. Change it if the colours come out washed or burnt.",
    "when_not_tiled": "This decides what happens to a video VAE that cannot be tiled. With warn, it runs its own code "
    "with no memory limit, and the summary says why. With stop, the run ends with an error.",
    # Memory
    "memory_gib": "This limits the GPU memory (RAM on a CPU) that is used beside the loaded weights and the result, in "
    "GiB. It changes the speed, not the picture. At 0, a small amount is chosen for you. More may be faster.",
    "tile_frames": "This sets a tile's length in latent frames, each of which is 4 frames for Wan and 8 for LTX. At 0, "
    "it is chosen for you.",
    "tile_size": "This sets a tile's height and width in pixels. It changes speed and memory, not the picture. At 0, "
    "it is chosen for you.",
    "host_gib": "This limits the RAM that is used, the result included, in GiB. To stay within it, frames go to a "
    "temporary file, or a long clip is done in stretches, which repeats some work. At 0, the free RAM is used.",
    "temporal_overlap": "Leave it at -1 for the exact result. From 0 up, LTX uses stable-diffusion.cpp's approximate "
    "tiles, which look ahead by this many latent frames. It must be smaller than tile_frames, if that is set.",
    # Encoding
    "pixels": "Connect the frames of one clip.",
    "video": "Connect the clip. A file is read a few frames at a time, and a trim is respected.",
    "source_first_frame": "Encoding starts at this frame of the source. The first is 0, and a negative number counts "
    "from the end.",
    "source_frame_count": "At most this many frames are encoded, counted at the new rate. At 0, there is no limit.",
    "width": "The clip is scaled to this width in pixels. With a height too, what does not fit is cropped. At 0, the "
    "clip keeps its shape.",
    "height": "The clip is scaled to this height in pixels. With a width too, what does not fit is cropped. At 0, the "
    "clip keeps its shape.",
    "source_frame_rate": "Frames are dropped or repeated to reach this many per second. Numbered pictures are taken to "
    "have this rate. At 0, the source's rate is kept.",
    "extra_frames": "Wan takes 4n + 1 frames, and LTX takes 8n + 1. With trim, the rest are dropped, with a warning. "
    "With pad, the last frame is repeated, and this pack's decodes give the original count back. With error, the run "
    "stops.",
    "extra_pixels": "Sides must be multiples of 8 (Wan 2.1), 16 (Wan 2.2) or 32 (LTX). With crop, the picture is cut "
    "around its centre, with a warning. With pad, the edge is repeated, and this pack's decodes give the original size "
    "back.",
    "images_are": "With clip, the images are the frames of one video. With stills, each is encoded alone, and comes "
    "back as itself.",
    "colour_matrix": "Set the source's colour matrix here if its tag is wrong or missing. Otherwise the tag is used, "
    "or you are told what was guessed.",
    "colour_range": "Set the source's colour range here if its tag is wrong or missing. Otherwise the tag is used, and "
    "a video without one is taken as limited.",
    "latent_values": "ComfyUI's own latents are raw. Those of WanVideoWrapper, diffusers and trainers are normalised, "
    "as the diffusion model sees them. For LTX the two are the same.",
    # Decoding
    "samples": "Connect a video latent. If it holds audio too, only the video is decoded.",
    "key": "If the file holds several tensors, name the one that is the latent.",
    "decode_timestep": "This tells the decoder of LTX-Video 0.9.1 to 0.9.8 how noisy the latent is, from 0 to 1.",
    "decode_noise_scale": "This share of noise, from 0 to 1, is mixed into the latent for LTX-Video 0.9.1 to 0.9.8.",
    "seed": "This seeds the decoder's noise. The same seed gives the same noise, at any tiling and on any device.",
    "first_frame": "Decoding starts at this frame. The first is 0, and a negative number counts from the end.",
    "frame_count": "This many frames are decoded. At 0, all are, up to the end.",
    "crop_x": "The decoded part starts this many pixels from the left edge.",
    "crop_y": "The decoded part starts this many pixels from the top edge.",
    "crop_width": "The decoded part is this many pixels wide. At 0, it reaches the right edge.",
    "crop_height": "The decoded part is this many pixels high. At 0, it reaches the bottom edge.",
    # Writing
    "audio": "This sound starts with the latent's first frame, and is cut to the length of the video.",
    "frame_rate": "The video has this many frames per second. At 0, the rate of the earlier video or of the latent is "
    "used. If there is none, the rate is 16 for Wan 2.1 and Wan 2.2 14B, and 24 for the rest.",
    "quality": "From best to low, H.264 and H.265 use the rate factors 10, 17, 23 and 28, and ProRes uses 4444, "
    "422 HQ, 422 and 422 LT. The other formats are lossless.",
    "format": "Choose h264 to play everywhere, h265 for 10 bits, prores for editing, or ffv1 for lossless 16 bits. For "
    "numbered pictures, png has 16 bits and exr has unclamped floats. The last four keep alpha.",
    "first_number": "The first of the numbered pictures gets this number.",
    "filename_prefix": "The file is saved under output/ with this folder and name, followed by a counter.",
    "last_frames": "The last_frame output gives this many frames.",
    "earlier_video": "The new frames follow this video, which must have the same size. They get its rate, colour tags "
    "and form of sound. If this node made it in the same format, it is copied, not encoded again.",
    "audio_starts_with": "With an earlier video, the audio can start with the new frames, or with the earlier video, "
    "whose own sound it then replaces. With auto, it spans both only if it is as long as both together.",
    "repeated_frames": "This many of the first new frames repeat the end of the earlier video, and are dropped.",
}
