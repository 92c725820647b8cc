resources:
  - afterword.yaml

# The ConfigMap's name includes a hash of these files, so changing one starts a rolling update.
configMapGenerator:
  - name: afterword
    files:
      - afterword.toml
      - afterword.rules

images:
  - name: afterword
    newName: registry.example/afterword
    newTag: latest
