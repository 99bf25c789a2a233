#!/bin/sh
# Make a video with HunyuanVideo 1.5. Flags given to this script replace those below.
exec radial-attn generate \
  --model hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v \
  --prompt "A fox trots through fresh snow at sunrise" \
  --offload model \
  --output hunyuan1.5.mp4 \
  "$@"
