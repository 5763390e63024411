// Copies a request as a command for a POSIX shell.
import { apiKey, encode } from "./api.js";
import { copy } from "./clipboard.js";

// Linux limits a program's argument to 128 KiB, and a character takes up to 3 bytes.
const MAX_ARGUMENT_LENGTH = 40_000;

const quote = (word) => `'${word.replaceAll("'", "'\\''")}'`;

export function copyAsCurl(path, body) {
  const [data, key] = [quote(encode(body)), apiKey()];
  const words = ["curl", quote(new URL(path, location).href), "-H 'Content-Type: application/json'"];
  if (key) words.push("-H", quote(`Authorization: Bearer ${key}`));
  const curl = words.join(" ");
  // The shell's own printf has no such limit.
  const isLong = data.length > MAX_ARGUMENT_LENGTH;
  const line = isLong ? `printf %s ${data} | ${curl} -d @-` : `${curl} -d ${data}`;
  copy(line, key ? "Copied the command. It holds your API key." : "Copied the command.");
}
