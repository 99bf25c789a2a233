#!/bin/sh
# Make a video with LTX-2. Flags given to this script replace those below.
exec radial-attn generate \
  --model Lightricks/LTX-2 \
  --prompt "A fox trots through fresh snow at sunrise. The snow crunches under its paws." \
  --height 704 --width 1280 \
  --offload model \
  --output ltx2.mp4 \
  "$@"
