#!/bin/sh
# Make a video with LTX-Video. Flags given to this script replace those below.
exec radial-attn generate \
  --model Lightricks/LTX-Video \
  --prompt "A fox trots through fresh snow at sunrise" \
  --height 704 --width 1216 \
  --output ltx.mp4 \
  "$@"
