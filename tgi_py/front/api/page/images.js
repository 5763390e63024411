// Reads an image file into the data URL that is both shown and sent.
import { make } from "./dom.js";
import { Problem } from "./notice.js";

const SERVER_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
// A larger file is scaled down, because every turn sends it again and a tab stores about 5 MB.
const MAX_BYTES = 500_000;
const MAX_EDGE = 1536;

export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw new Problem(`${file.name} is not an image that this browser can read.`);
  return SERVER_TYPES.includes(file.type) && file.size <= MAX_BYTES ? dataUrl(file) : jpeg(bitmap);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Problem(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

function jpeg(bitmap) {
  const scale = Math.min(1, MAX_EDGE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((edge) => Math.ceil(edge * scale));
  const context = make("canvas", { width, height }).getContext("2d");
  context.fillStyle = "white"; // behind what is transparent, as on the server
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", 0.9);
}
