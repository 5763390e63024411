// Starts Swagger UI on this server's OpenAPI document.
import { load } from "./storage.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
document.documentElement.classList.toggle("dark-mode", prefersDark);

const spec = await (await fetch("api-doc/openapi.json")).json();
// Only the browser knows the prefix under which a proxy serves us.
spec.servers = [{ url: new URL(".", location).href.slice(0, -1) }];

const swagger = SwaggerUIBundle({
  spec,
  dom_id: "#swagger",
  deepLinking: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null, // or it would send the document's address to swagger.io
});
const key = load("settings")?.key?.trim();
if (key) swagger.preauthorizeApiKey("apiKey", key);
