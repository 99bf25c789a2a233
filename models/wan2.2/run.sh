#!/bin/sh
# Make a video with Wan 2.2. Flags given to this script replace those below.
exec radial-attn generate \
  --model Wan-AI/Wan2.2-T2V-A14B-Diffusers \
  --prompt "A fox trots through fresh snow at sunrise" \
  --negative-prompt "blurry, washed out, overexposed, frozen, flickering, compression artefacts, captions, watermark, deformed hands, deformed face, extra limbs, cluttered background" \
  --offload model \
  --output wan2.2.mp4 \
  "$@"
