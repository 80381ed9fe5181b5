// Attachments: those of a message, and those that are about to be sent.
import { fill, h } from "./dom.js";
import { keepingEnd } from "./scrolling.js";

const THUMBNAIL = 640;  // pixels

/** The files of a message. One that is still on its way has no `data`. */
export const attached = (files = []) => files.length > 0 && h("ul.files", files.map(({ name, media_type, data }) => {
  const label = name || media_type;
  if (!data) return h("li", label);
  // With no type of its own, a browser saves it and never opens it as a page of this site.
  const blob = new Blob([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], { type: "application/octet-stream" });
  const save = () => {
    const href = URL.createObjectURL(blob);
    h("a", { href, download: name || `attachment.${media_type.split("/")[1]}` }).click();
    URL.revokeObjectURL(href);
  };
  const item = h("li", h("button.quiet", { onclick: save, title: "Save" }, label));
  const place = (canvas) => keepingEnd(() => item.prepend(canvas));
  if (media_type.startsWith("image/")) picture(blob, label).then(place, () => item.append(" (it cannot be shown)"));
  return item;
}));

/** Drawn on a canvas, since the page's policy lets no image element have a `data:` or `blob:` address. */
async function picture(blob, label) {
  const bitmap = await createImageBitmap(blob), scale = Math.min(1, THUMBNAIL / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((size) => Math.ceil(size * scale));
  const canvas = h("canvas", { role: "img", "aria-label": label, width, height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  return canvas;
}

/** The files that the user has picked, pasted or dropped into `form`, listed in `list`. */
export class Picked {
  files = [];

  constructor(form, list) {
    const { file, attach, message } = form.elements, add = (files) => this.set([...this.files, ...files]);
    Object.assign(this, { list, message });
    attach.onclick = () => file.click();
    file.onchange = () => (add(file.files), (file.value = ""));
    form.addEventListener("paste", ({ clipboardData }) => clipboardData.getData("text") || add(clipboardData.files));
    form.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    form.addEventListener("drop", (event) => event.dataTransfer.files.length && (event.preventDefault(), add(event.dataTransfer.files)));
  }

  set(files) {
    this.files = files;
    const remove = (file) => () => (this.set(files.filter((each) => each !== file)), this.message.focus());
    fill(this.list, files.map((file) =>
      h("li", file.name, h("button.quiet", { type: "button", "aria-label": `Remove ${file.name}`, onclick: remove(file) }, "✕"))));
  }
}

/** A file as the server takes it. */
export const encoded = (file) => new Promise((resolve, reject) => {
  const reader = new FileReader();
  reader.onload = () => resolve({ name: file.name, media_type: file.type, data: reader.result.split(",")[1] ?? "" });
  reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach it again.`));
  reader.readAsDataURL(file);
});
