// The server sends the photo and its maps once, so the slider needs no request. Downloads are rendered at full size.

const TINT = [255, 0, 200];
const OPACITY = 0.45;
const $ = (id) => document.getElementById(id);

let token = "";
let latestFile = null; // The most recently selected file. A response for any other is stale.
let preview = null; // { file, photo, map }: the last two are ImageData of one size.

async function sendRequest(path, body) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { method: body ? "POST" : "GET", body, headers }).catch(() => {
    throw new Error("The server does not respond. Check that errnet-trt serve is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) $("login").hidden = false;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server returned status ${response.status}.`);
}

function showProblem(error) {
  $("problem").textContent = error?.message ?? "";
  $("problem").hidden = !error;
}

async function checkHealth() {
  const health = await (await sendRequest("health")).json();
  $("login").hidden = Boolean(health.model);
  if (!health.model && token) throw new Error("That is not this server's token.");
  if (health.model) $("model").textContent = `${health.model} · ${health.precision} · ${health.runtime} · ${health.device}`;
}

async function loadPixels(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  const { width, height } = image;
  const context = Object.assign(document.createElement("canvas"), { width, height }).getContext("2d");
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, width, height);
}

function tintMask({ data, width, height }, levels, threshold) {
  const isInside = (x, y) => x >= 0 && y >= 0 && x < width && y < height && levels[4 * (y * width + x)] > threshold;
  const stroke = 1 + Math.floor(Math.max(width, height) / 600);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      if (!isInside(x, y)) continue;
      const offset = 4 * (y * width + x);
      const isEdge = !(isInside(x - stroke, y) && isInside(x + stroke, y) && isInside(x, y - stroke) && isInside(x, y + stroke));
      for (let c = 0; c < 3; c++) data[offset + c] = isEdge ? 255 : data[offset + c] + OPACITY * (TINT[c] - data[offset + c]);
    }
  }
}

function drawOverlay() {
  const { photo, map } = preview;
  const overlay = new ImageData(photo.data.slice(), photo.width);
  const threshold = $("threshold").valueAsNumber;
  if ($("tinted").checked) tintMask(overlay, map.data, 255 * threshold);
  $("level").textContent = threshold.toFixed(2);
  Object.assign($("overlay"), { width: photo.width, height: photo.height }).getContext("2d").putImageData(overlay, 0, 0);
}

function selectOutput(button, map) {
  for (const child of $("outputs").children) child.setAttribute("aria-pressed", child === button);
  preview.map = map;
  drawOverlay();
}

function createOutputButton({ name, meaning, image }, map) {
  const button = $("output").content.firstElementChild.cloneNode(true);
  button.querySelector("img").src = image;
  button.querySelector("strong").textContent = name;
  button.querySelector("span").textContent = meaning;
  button.onclick = () => selectOutput(button, map);
  return button;
}

async function submitPhoto(file) {
  if (!file) return;
  latestFile = file;
  showProblem(null);
  $("result").hidden = true;
  $("status").textContent = `Processing ${file.name}…`;
  try {
    const result = await (await sendRequest("preview", file)).json();
    const [photo, ...maps] = await Promise.all([result.photo, ...result.outputs.map(({ image }) => image)].map(loadPixels));
    if (file !== latestFile) return;
    preview = { file, photo };
    $("outputs").replaceChildren(...result.outputs.map((output, index) => createOutputButton(output, maps[index])));
    const maskIndex = Math.max(0, result.outputs.findIndex(({ name }) => name === "P_3"));
    selectOutput($("outputs").children[maskIndex], maps[maskIndex]);
    $("status").textContent = `${file.name} · ${result.width} × ${result.height} · ${Math.round(result.milliseconds)} ms`;
    $("drop").classList.add("used");
    $("result").hidden = false;
  } catch (error) {
    if (file !== latestFile) return;
    $("status").textContent = "";
    showProblem(error);
  }
}

async function downloadImage(button) {
  const { kind } = button.dataset;
  const { file } = preview;
  button.disabled = true;
  try {
    const response = await sendRequest(`mask?kind=${kind}&threshold=${$("threshold").value}`, file);
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download: `${file.name.replace(/\.[^.]*$/, "")}.${kind}.png` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } finally {
    button.disabled = false;
  }
}

$("file").onchange = ({ target }) => {
  submitPhoto(target.files[0]);
  target.value = ""; // So that the same file can be selected again.
};
document.addEventListener("paste", (event) => submitPhoto(event.clipboardData.files[0]));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    $("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") submitPhoto(event.dataTransfer.files[0]);
  });
}
$("threshold").oninput = $("tinted").onchange = drawOverlay;
for (const button of document.querySelectorAll("[data-kind]")) button.onclick = () => downloadImage(button).catch(showProblem);
$("login").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value;
  showProblem(null);
  checkHealth().then(() => submitPhoto(latestFile), showProblem);
};
checkHealth().catch(showProblem);
