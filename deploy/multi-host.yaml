# One model across two hosts of eight GPUs, as a LeaderWorkerSet.
# Set the images and MODEL_ID, and first make the secret that the hosts share:
#   kubectl create secret generic tgi-py-group --from-literal SHARD_SECRET="$(openssl rand -hex 32)"
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tgi-py-group # bind it to a role that may list and read the bucket
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: tgi-py-group
spec:
  replicas: 1
  startupPolicy: LeaderCreated # the leader is not ready until its workers have joined
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: {app: tgi-py-group, role: leader}
        annotations:
          prometheus.io/scrape: "true"
          prometheus.io/port: "8080"
      spec:
        serviceAccountName: tgi-py-group
        enableServiceLinks: false
        terminationGracePeriodSeconds: 105
        securityContext: &pod-security
          runAsNonRoot: true
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: server
            image: tgi-py
            command: [tgi-py, serve]
            env:
              - {name: MODEL_ID, value: "s3://your-bucket/models/your-model"}
              - {name: DEVICE, value: cuda}
              - {name: PORT, value: "8080"}
              - {name: JSON_OUTPUT, value: "true"}
              - {name: MASTER_ADDR, value: $(LWS_LEADER_ADDRESS)}
              - &world-size {name: WORLD_SIZE, value: "16"} # hosts times GPUs
            envFrom: &secret
              - secretRef: {name: tgi-py-group}
            ports:
              - {name: http, containerPort: 8080}
            startupProbe:
              httpGet: {path: /live, port: http}
              periodSeconds: 2
              failureThreshold: 1800
            readinessProbe:
              httpGet: {path: /health, port: http}
              periodSeconds: 2
              timeoutSeconds: 2
              failureThreshold: 2
            livenessProbe:
              httpGet: {path: /live, port: http}
              timeoutSeconds: 5
            lifecycle: &pause
              preStop:
                sleep: {seconds: 5}
            resources: &resources
              requests: {cpu: "16", memory: 64Gi, ephemeral-storage: 200Gi}
              limits: {nvidia.com/gpu: "8"}
            securityContext: &container-security
              readOnlyRootFilesystem: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts: &mounts
              - {name: scratch, mountPath: /data, subPath: data}
              - {name: scratch, mountPath: /cache, subPath: cache}
              - {name: scratch, mountPath: /tmp, subPath: tmp}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - {name: scratch, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
    workerTemplate:
      metadata:
        labels: {app: tgi-py-group, role: worker}
      spec:
        serviceAccountName: tgi-py-group
        enableServiceLinks: false
        terminationGracePeriodSeconds: 105 # it stays until the leader has drained
        securityContext: *pod-security
        containers:
          - name: shards
            image: tgi-py
            command: [tgi-py, shard] # the leader says which model to load, and how
            env:
              - {name: DEVICE, value: cuda}
              - {name: JSON_OUTPUT, value: "true"}
              - {name: MASTER_ADDR, value: $(LWS_LEADER_ADDRESS)}
              - {name: RANK, value: $(LWS_WORKER_INDEX)}
              - *world-size
            envFrom: *secret
            lifecycle: *pause
            resources: *resources
            securityContext: *container-security
            volumeMounts: *mounts
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: tgi-py-group-api # the controller makes a service of the set's own name
spec:
  selector: {app: tgi-py-group, role: leader}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# torch.distributed checks no secret, so only the group's pods may reach any port but the API's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tgi-py-group
spec:
  podSelector:
    matchLabels: {app: tgi-py-group}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: tgi-py-group}
    - ports:
        - {port: http}
