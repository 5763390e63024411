// The message being written: its text, and the images pasted, dropped or chosen for it.
import { byId, make, quietButton } from "./dom.js";
import { readImage } from "./images.js";
import { clearNotice, Problem, showProblem } from "./notice.js";
import { load, save } from "./storage.js";

const input = byId("draft");
let images = load("draft-images") ?? [];

export const readDraft = () => ({ text: input.value, images });

export function setDraft(draft) {
  input.value = draft.text;
  save("draft", draft.text);
  setImages(draft.images);
}

/** Returns a message that got no answer to the composer, ahead of anything typed since. */
export function putBack(message) {
  const text = [message.text, input.value].filter(Boolean).join("\n\n");
  setDraft({ text, images: [...message.images, ...images] });
}

/** `whyNoImages` returns a sentence if images cannot be attached at present. */
export function startDraft(whyNoImages) {
  async function attach(files) {
    try {
      if (whyNoImages()) throw new Problem(whyNoImages());
      clearNotice();
      for (const file of files) {
        const image = await readImage(file);
        setImages([...images, image]);
      }
    } catch (error) {
      showProblem(error);
    }
  }

  function attachFrom(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    attach([...files]);
  }

  input.onpaste = (event) => {
    // Office programs copy a picture of the text beside the text itself.
    if (!event.clipboardData.types.includes("text/rtf")) attachFrom(event, event.clipboardData);
  };
  document.ondrop = (event) => attachFrom(event, event.dataTransfer);
  document.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = (event) => {
    attachFrom(event, event.target);
    event.target.value = ""; // so that the same file can be chosen again
  };
  input.oninput = () => save("draft", input.value);
  setDraft({ text: load("draft") ?? "", images });
}

function setImages(urls) {
  images = urls;
  save("draft-images", urls);
  byId("attachments").replaceChildren(...urls.map(thumbnail));
}

function thumbnail(src, index) {
  const remove = quietButton("×", () => {
    setImages(images.toSpliced(index, 1));
    input.focus();
  });
  remove.ariaLabel = `Remove image ${index + 1}`;
  return make("div", {}, make("img", { src, alt: `Image ${index + 1}` }), remove);
}
