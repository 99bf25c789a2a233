#!/bin/sh
# Make a video with HunyuanVideo. Flags given to this script replace those below.
exec radial-attn generate \
  --model hunyuanvideo-community/HunyuanVideo \
  --prompt "A fox trots through fresh snow at sunrise" \
  --offload model \
  --output hunyuan.mp4 \
  "$@"
