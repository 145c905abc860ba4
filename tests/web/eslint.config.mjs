// For `make lint-web`, which runs from the repository's root.

import js from "@eslint/js";
import globals from "globals";

const LINTED = ["code", "conversations", "markdown", "models", "remedies", "store", "turn"];

export default [
  {
    ...js.configs.recommended,
    files: LINTED.map((name) => `services/api/baton_api/web/${name}.js`),
    languageOptions: { globals: globals.browser },
  },
  { ignores: ["**/vendor/"] },
];
