# Replicas of one model, each on one GPU, read from S3 and scaled on the depth of the queue.
# Set the image and MODEL_ID. docs/deploying.md lists what the cluster must have.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tgi-py # bind it to a role that may list and read the bucket
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tgi-py
spec:
  progressDeadlineSeconds: 2100
  selector:
    matchLabels: {app: tgi-py}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: tgi-py}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: tgi-py
      enableServiceLinks: false # their variables can have the names of flags
      terminationGracePeriodSeconds: 105 # the pause, the drain, and time to exit
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: tgi-py
          env:
            # A prefix or a GGUF file. The model may also take images, embed or rerank.
            - {name: MODEL_ID, value: "s3://your-bucket/models/your-model"}
            - {name: DEVICE, value: cuda} # fail, rather than serve slowly on the CPU
            - {name: PORT, value: "8080"}
            - {name: JSON_OUTPUT, value: "true"}
            # Requests beyond one batch wait in the queue, which is what the autoscaler sees.
            - {name: MAX_BATCH_SIZE, value: "64"}
            - {name: MAX_CONCURRENT_REQUESTS, value: "128"}
            - {name: GRACEFUL_TERMINATION_TIMEOUT, value: "90"}
            # Callers' image URLs cannot reach the cluster's network, unless a host is added here.
            - {name: ALLOW_IMAGES_FROM, value: public}
          envFrom:
            # API_KEY, and AWS_ACCESS_KEY_ID with AWS_SECRET_ACCESS_KEY where there is no role.
            - secretRef: {name: tgi-py, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe: # the port opens once the model is loaded: allow 30 minutes
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe: # fails while a shard restarts, and during a drain
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe: # passes through both
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # new requests still arrive until every proxy has dropped the pod
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /data, subPath: data}
            - {name: scratch, mountPath: /cache, subPath: cache}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}} # for NCCL, with several GPUs
---
apiVersion: v1
kind: Service
metadata:
  name: tgi-py
spec:
  selector: {app: tgi-py}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tgi-py
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tgi-py}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: tgi_queue_size}
        target: {type: AverageValue, averageValue: "4"}
    # An empty queue does not mean idle: this keeps replicas that are busy.
    - type: Pods
      pods:
        metric: {name: tgi_batch_current_size}
        target: {type: AverageValue, averageValue: "48"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tgi-py
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tgi-py}
