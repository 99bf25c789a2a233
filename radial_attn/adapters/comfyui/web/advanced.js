// The classic canvas ignores an input's `advanced` option, and hides only the widgets that carry the flag themselves.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "radial_attn.advanced",
  nodeCreated(node) {
    if (node.comfyClass !== "RadialAttention") return;
    for (const widget of node.widgets) widget.advanced = Boolean(widget.options.advanced);
  },
});
